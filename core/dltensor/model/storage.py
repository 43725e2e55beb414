"""Storage types, and the dense parts that each is made of."""

from __future__ import annotations

from enum import StrEnum

from dltensor.model.errors import UsageError


class StorageType(StrEnum):
    """How values are laid out. For a tensor with `n` stored values, or `k` stored rows:

    | type       | data             | indices             | indptr      |
    |------------|------------------|---------------------|-------------|
    | csr        | (n,)             | (n,) columns        | rows + 1    |
    | csc        | (n,)             | (n,) rows           | columns + 1 |
    | row_sparse | (k, *shape[1:])  | (k,) rows           |             |
    | coo        | (n,)             | (rank, n) positions |             |

    Indices may come in any order, and the values of repeated ones add up.
    """

    DENSE = "dense"
    CSR = "csr"
    ROW_SPARSE = "row_sparse"
    CSC = "csc"
    COO = "coo"

    @staticmethod
    def parse(spec: StorageType | str) -> StorageType:
        word = str(spec).strip().lower().replace("-", "_")
        try:
            return StorageType("dense" if word == "default" else word)  # MXNet's word for dense
        except ValueError:
            known = ", ".join(StorageType)
            raise UsageError(f'unknown storage type "{spec}"; choose from {known}') from None

    @property
    def parts(self) -> tuple[str, ...]:
        if self is StorageType.DENSE:
            return ("data",)
        return ("data", "indices", "indptr") if self.is_compressed else ("data", "indices")

    @property
    def is_compressed(self) -> bool:
        """Whether one axis is given by an `indptr`."""
        return self in (StorageType.CSR, StorageType.CSC)

    def allows_rank(self, rank: int) -> bool:
        if self.is_compressed:
            return rank == 2
        return self is StorageType.DENSE or rank >= 1

    def rank_rule(self) -> str:
        return f"{self} needs rank {'2' if self.is_compressed else '1 or more'}"


DENSE, CSR, ROW_SPARSE = StorageType.DENSE, StorageType.CSR, StorageType.ROW_SPARSE
CSC, COO = StorageType.CSC, StorageType.COO
