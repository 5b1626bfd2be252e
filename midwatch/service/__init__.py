"""The use cases that the API, the console and the activities share."""
