"""OpenAI's API over a decoding engine, and a gateway that records what it samples."""

from kimijax.errors import require

for _module in ("starlette", "uvicorn", "llguidance"):
    require(_module, extra="serve", purpose="kimijax serve")
