"""Model prices that the operator sets."""

from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

_Dollars = Annotated[Decimal, Field(ge=0, le=100_000)]


class ModelRate(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    input_mtok: _Dollars = Decimal()  # For a million tokens.
    output_mtok: _Dollars = Decimal()
    second: _Dollars = Decimal()  # Per second of a prediction's compute time.
    call: _Dollars = Decimal()

    def cost(self, input_tokens: int, output_tokens: int, seconds: Decimal) -> Decimal:
        tokens = self.input_mtok * input_tokens + self.output_mtok * output_tokens
        return tokens.scaleb(-6) + self.second * seconds + self.call
