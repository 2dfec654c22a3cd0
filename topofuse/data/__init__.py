"""What is trained and tested on: scenes, scans, questions and conversations."""
