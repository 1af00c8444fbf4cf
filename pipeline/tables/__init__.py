"""The embedding tables on TorchRec: planning, sharding and lookups."""
