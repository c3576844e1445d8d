"""What is computed: one file a task, with its batch, its loss and the layout of its tokens."""
