"""What all speech families share: reading text, the flow, and its messages."""
