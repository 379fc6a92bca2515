"""sentence-transformers behind FastAPI, as its users write it: FOLDER PORT."""

import sys

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer

app, model = FastAPI(), SentenceTransformer(sys.argv[1])


class Body(BaseModel):
    input: str


@app.post("/v1/embeddings")
def embed(body: Body) -> dict:
    return {"data": [{"embedding": model.encode(body.input).tolist()}]}


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="error")
