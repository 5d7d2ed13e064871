package wrapper

// ProcessorFiles are where such a checkpoint may keep its chat template, in place of the tokenizer's files.
var ProcessorFiles = []string{"chat_template.json", "processor_config.json"}
