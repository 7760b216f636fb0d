"""What all text-to-speech families share: text normalisation, sentence splitting, the flow and audio encoding."""
