from forkpoint.serialization import register_type


class Money:
    def __init__(self, cents: int, currency: str) -> None:
        self.cents, self.currency = cents, currency


register_type(
    Money,
    encode=lambda money: (money.cents, money.currency),
    decode=lambda stored: Money(*stored),
)


from dataclasses import dataclass


@dataclass
class Parcel:  # Was shipping.models.Package, with one field: grams.
    kilos: float
    fragile: bool = False


def upgrade(fields: dict) -> dict:
    if "grams" in fields:
        fields["kilos"] = fields.pop("grams") / 1000
    return fields


register_type(Parcel, name="shipping.models:Package", upgrade=upgrade)
