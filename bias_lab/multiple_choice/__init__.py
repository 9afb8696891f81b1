"""Multiple-choice evaluation, shared by all methods. Start reading at `evaluation.ask`."""
