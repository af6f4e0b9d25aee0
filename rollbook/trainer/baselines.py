"""The group-size check now lives in `guards`."""

from rollbook.trainer.guards import check_group_size

__all__ = ["check_group_size"]
