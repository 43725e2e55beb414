"""The pickle parser under the name that it has in this format's package."""

from dltensor.formats.shared.pickles.parser import Ledger, Resolver, Unpickler

__all__ = ["Ledger", "Resolver", "Unpickler"]
