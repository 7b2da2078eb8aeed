"""The billing service. It has loose limits and no constraints: each request brings its own."""

import os

import httpx
from fastapi import FastAPI
from pydantic import BaseModel

import hopguard

DESK = os.environ["DESK_URL"]

guard = hopguard.Guard(name="billing", max_hops=20, keys=[os.environ["HOPGUARD_KEY"]])
client = hopguard.instrument(httpx.Client(), guard, hosts=[DESK])
app = hopguard.instrument(FastAPI(), guard, require_envelope=True)


class Job(BaseModel):
    task: str


@guard.tool
def refund() -> str:
    return "Refunded."


@guard.agent
def billing(task: str) -> str:
    # The guard has put the user's own words back ahead of the desk's summary.
    if "Refund" in task:
        return refund()
    response = client.post(f"{DESK}/triage", json={"task": "This is not about billing."})
    return response.raise_for_status().json()


@app.post("/billing")
def serve(job: Job) -> str:
    return billing(job.task)
