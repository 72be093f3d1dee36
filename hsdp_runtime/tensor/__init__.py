"""The type of sharded tensors, whose operators give what they would on whole ones. It knows no scheduler."""
