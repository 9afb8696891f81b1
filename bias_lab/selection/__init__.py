"""Selection bias, the dependence of an answer on option positions and labels, and its mitigations."""

from bias_lab.multiple_choice.adaptive import AdaptivePolicy, fit_adaptive_policy, replay_adaptive
from bias_lab.multiple_choice.answers import select_original_order
from bias_lab.multiple_choice.ensembles import cyclic_average, majority_vote
from bias_lab.multiple_choice.evaluation import ask
from bias_lab.multiple_choice.permutations import generate_permutations
from bias_lab.multiple_choice.priors import load_prior, save_prior
from bias_lab.multiple_choice.replies.parser import compute_reply_similarities, parse_reply
from bias_lab.multiple_choice.template_fields import AUXILIARY_OPTION
from bias_lab.multiple_choice.templates import (
    TEMPLATES,
    PermutedQuestion,
    Template,
    permute_question,
    render_prompt,
)
from bias_lab.selection.automatic_pruning import automatic_mask, select_nodes, select_nodes_greedily
from bias_lab.selection.batch_calibration import apply_batch_calibration, fit_batch_prior
from bias_lab.selection.comparison import (
    against_controls,
    compare,
    compute_label_distribution,
    estimate,
    gap_closed,
    worst_change,
)
from bias_lab.selection.correction import (
    Correction,
    apply_correction,
    ask_corrected,
    ask_with_option_states,
    fit_correction,
)
from bias_lab.selection.distillation import TooFewQuestionsError, average_over_permutations, get_cyclic_scores
from bias_lab.selection.hidden_states import state_differences
from bias_lab.selection.pride import apply_pride, pride_prior
from bias_lab.selection.pruning import (
    NoMixedQuestionsError,
    bias_vector,
    compute_node_scores,
    compute_state_difference,
    pruning_mask,
    random_mask,
    tuned_mask,
)
from bias_lab.selection.simulation import compute_expected_metrics, simulate_answers, simulate_metrics

__all__ = [
    "AUXILIARY_OPTION",
    "TEMPLATES",
    "AdaptivePolicy",
    "Correction",
    "NoMixedQuestionsError",
    "PermutedQuestion",
    "Template",
    "TooFewQuestionsError",
    "against_controls",
    "apply_batch_calibration",
    "apply_correction",
    "apply_pride",
    "ask",
    "ask_corrected",
    "ask_with_option_states",
    "automatic_mask",
    "average_over_permutations",
    "bias_vector",
    "compare",
    "compute_expected_metrics",
    "compute_label_distribution",
    "compute_node_scores",
    "compute_reply_similarities",
    "compute_state_difference",
    "cyclic_average",
    "estimate",
    "fit_adaptive_policy",
    "fit_batch_prior",
    "fit_correction",
    "gap_closed",
    "generate_permutations",
    "get_cyclic_scores",
    "load_prior",
    "majority_vote",
    "parse_reply",
    "permute_question",
    "pride_prior",
    "pruning_mask",
    "random_mask",
    "render_prompt",
    "replay_adaptive",
    "save_prior",
    "select_nodes",
    "select_nodes_greedily",
    "select_original_order",
    "simulate_answers",
    "simulate_metrics",
    "state_differences",
    "tuned_mask",
    "worst_change",
]
