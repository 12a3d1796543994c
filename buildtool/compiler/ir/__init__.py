"""The intermediate representation. It says what each output element is; a back end chooses the loops."""
