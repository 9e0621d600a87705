"""The built-in workers for --model. Only a worker process imports TensorFlow."""
