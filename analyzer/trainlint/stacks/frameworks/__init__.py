"""The trainers that are built on the libraries beside this folder."""
