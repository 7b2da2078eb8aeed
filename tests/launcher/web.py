"""The desk behind HTTP, for uvicorn and for gunicorn's plain workers."""

import json
import os

import httpx
from desk import serve
from fastapi import FastAPI

app = FastAPI()


def ask_the_peer(text):
    with httpx.Client(trust_env=False, timeout=60) as client:
        return client.get(f"{os.environ['PEER']}/", params={"text": text}).json()


@app.get("/")
def chat(text: str):
    return serve(text, ask_the_peer if "PEER" in os.environ else None)


def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [json.dumps(serve(environ["QUERY_STRING"].removeprefix("text="))).encode()]
