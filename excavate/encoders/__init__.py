"""Turn the rows that users have (arrays, data frames, photographs, texts) into the tensors that a CEM takes."""
