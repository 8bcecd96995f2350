from trainlint.model import Rule
from trainlint_rules.crashes._crash import ReportsCrashes


class LibraryRefuses(ReportsCrashes, Rule):
    """A library's own checks refuse the values that the run gives it.

    The checks are rows of a table, each with the releases that have it and its source file:

    - `TrainingArguments`, `Trainer` and `EarlyStoppingCallback`: strategies and steps that do not fit together, a
      missing evaluation set, a stream without `max_steps`, a best metric that nothing computes;
    - TRL: a `PeftModel` or a `ref_model` beside `peft_config`, and other options that exclude each other;
    - peft: options, the task type against the model's head, and targets that the architecture lacks;
    - the Auto classes: a model type that the release lacks, or that the class does not take;
    - torch: the options of `DataLoader`, Adam and SGD;
    - LLaMA-Factory: a template that the release lacks, or a text template for a dataset with images.

    Hydra's refusal of an override or a defaults list, and Fire's of a flag, are reported under this rule too.

    A row is reported only where the files decide every value that it reads, and is a warning where the release is
    not known. Nothing is judged in a library of which the project has its own copy, in TRL under Unsloth, or in a
    model that brings its own code.

    ## Example

    ```python
    TrainingArguments(eval_strategy="epoch", load_best_model_at_end=True)  # it saves by steps
    ```

    ## Remedy

    Each finding names the setting to change.

    ## Fix safety

    There is no fix: either of two settings may be the one that you meant.

    ## Source

    Read in transformers 4.26 to 5.27.1, TRL 0.7 to 1.21, peft 0.3 to 0.22, torch 1.10 to 2.16 and LLaMA-Factory 0.8 to
    0.9.5. The rows for transformers 4.57.6, peft 0.17.1 and torch 2.13.0 are run on a CPU, each beside a near miss.
    """

    code = "TL520"
    name = "library-refuses"
    evidence = "cpu"
    kind = "refusal"
