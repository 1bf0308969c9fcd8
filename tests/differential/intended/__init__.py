"""Where the engines differ on purpose. Each rule names one situation and gives its reason.

A rule gives up as little as it can: prefer `adjusted` to `final`, and `final` to `avoided`.
"""

from differential.intended.adjusted import ADJUSTED
from differential.intended.avoided import AVOIDED
from differential.intended.final import FINAL

__all__ = ["ADJUSTED", "AVOIDED", "FINAL"]
