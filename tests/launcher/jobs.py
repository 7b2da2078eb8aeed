"""The desk in a Celery worker. Run as a program, it has an agent send that worker a task."""

import json
import os
import sys

from celery import Celery
from desk import serve

app = Celery("jobs", broker=os.environ["REDIS"], backend=os.environ["REDIS"])
task = app.task(serve, name="serve")

if __name__ == "__main__":
    print(json.dumps(serve(sys.argv[1], lambda text: task.delay(text).get(60))))
