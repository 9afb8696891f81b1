"""What only the lessons and the experiments need: profiles, recordings, claims, runs and their results."""

from bias_lab.course.claims import Claims, load_results
from bias_lab.course.experiment_runner import Plan, plan_units
from bias_lab.course.experiments import Experiment, load_experiment
from bias_lab.course.lesson_runner import replicate
from bias_lab.course.results import Results
from bias_lab.course.runs import Run, Unit

__all__ = [
    "Claims",
    "Experiment",
    "Plan",
    "Results",
    "Run",
    "Unit",
    "load_experiment",
    "load_results",
    "plan_units",
    "replicate",
]
