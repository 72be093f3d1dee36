"""What a loop needs that takes turns between training and generating."""
