"""The front desk. It takes the user's request, and its agent asks the billing service."""

import os

import httpx
from fastapi import FastAPI
from pydantic import BaseModel

import hopguard
from hopguard import Constraint, Guard, Violation

BILLING = os.environ["BILLING_URL"]
READ_ONLY = Constraint(id="READ_ONLY", forbids="refund", set_by="the user's plan")

guard = Guard(name="desk", max_hops=4, keys=[os.environ["HOPGUARD_KEY"]])
client = hopguard.instrument(httpx.Client(), guard, hosts=[BILLING])
app = hopguard.instrument(FastAPI(), guard)


class Chat(BaseModel):
    text: str
    read_only: bool = False


class Job(BaseModel):
    task: str


@guard.agent
def triage(task: str) -> str:
    # A model would write this summary. It leaves out most of what the user said.
    response = client.post(f"{BILLING}/billing", json={"task": "A question about an order."})
    return response.raise_for_status().json()


@app.post("/chat")
def chat(body: Chat) -> str:
    try:
        with guard.request(body.text, constraints=[READ_ONLY] if body.read_only else []):
            return triage(body.text)
    except Violation as error:
        return f"{type(error).__name__}: {error}"


@app.post("/triage")
def handed_back(job: Job) -> str:
    return triage(job.task)
