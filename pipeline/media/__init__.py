"""Images, clips and arrays: how to recognise, measure and decode them."""
