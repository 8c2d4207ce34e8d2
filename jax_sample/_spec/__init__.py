"""What a call is made of: its named arrays, its static request, and its tuning."""
