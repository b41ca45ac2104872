"""MTP and EAGLE, which draft a token at a time, in SGLang's own worker for them. Only such a launch loads this."""
