head_node:
  resources: {CPU: 2}
