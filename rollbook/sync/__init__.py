"""Weight sync from the trainer to the explorers.

1. The trainer's `publisher.Publisher` hands a version to a transport, and announces it in the buffer.
2. An explorer's `subscriber.Subscriber` turns the announcement into a `weights.WeightsRef` for its engine.
3. The engine reads the tensors through that reference, from the same transport. vLLM does so in `into_vllm`.

The transports are `file_transport`, `nccl_transport` and `ipc_transport`, and `methods` chooses among them.
"""

# vLLM is started with these two names. Importing the extension registers the backend in each of its workers.
VLLM_BACKEND = "rollbook"
VLLM_EXTENSION = "rollbook.sync.into_vllm.Extension"
