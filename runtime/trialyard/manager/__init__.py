"""The resource manager: the gRPC service, the tick loop and the store around the core."""
