"""The wire: generated stubs, conversion to and from the model, the token and the client."""
