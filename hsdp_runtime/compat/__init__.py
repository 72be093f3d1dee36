"""Every use of a private torch API, one file a topic, so that a torch upgrade has one place to look."""
