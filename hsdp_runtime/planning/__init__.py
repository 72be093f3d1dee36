"""What a step needs of a device, found without one: `estimate()` and the `plan` command."""
