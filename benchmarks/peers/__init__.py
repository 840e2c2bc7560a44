"""One module per library. `trainer(workload, threads)` returns a function that trains for a number of epochs, in
shuffled batches, and gives the last one's mean loss. All start from Glorot-uniform weights and zero biases.
"""
