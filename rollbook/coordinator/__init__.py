"""Coordination of the trainer and the explorers, which communicate only through transactions on the buffer.

Start with `flow_control`. The explorers' transactions are in `rollout_scheduler`, and the trainer's in `batches`.
"""
