"""JSON, with numbers kept exact."""

import codecs
from decimal import Decimal
from typing import Any

import msgspec

from tidemill.model.errors import InputError
from tidemill.model.limits import MAX_NESTING, MAX_RECORD_BYTES, TOO_LARGE

ONE_PER_LINE = "expected one whole JSON object on each line"
decode_json = msgspec.json.Decoder(float_hook=Decimal).decode
encode_json = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode


def read_json(text: bytes) -> Any:
    if len(text) > MAX_RECORD_BYTES:
        raise InputError(TOO_LARGE)
    try:
        return decode_json(text.removeprefix(codecs.BOM_UTF8))
    except UnicodeError:
        raise InputError("the text is not UTF-8; save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"the record nests deeper than the limit of {MAX_NESTING}") from None
    except (msgspec.DecodeError, ArithmeticError) as error:
        if b"\0" in text[:4]:
            raise InputError("the text is not UTF-8; save it as UTF-8") from None
        raise InputError(f"{ONE_PER_LINE}: {error}") from None
