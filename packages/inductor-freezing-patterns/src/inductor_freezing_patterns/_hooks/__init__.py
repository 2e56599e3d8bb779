"""Where the package meets Dynamo, Inductor and AOTInductor."""
