scorers:
  long: {type: length, target: 200}
