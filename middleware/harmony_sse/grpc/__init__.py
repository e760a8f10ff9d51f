"""A gRPC front that Matrix's client can call. Needs the extra `grpc`."""
