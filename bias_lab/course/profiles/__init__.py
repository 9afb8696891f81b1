"""Profiles set a lesson's models, datasets and sample sizes, so that the same cells run at any scale."""

from bias_lab.course.profiles.acmite import ACMITE_PROFILES, AcmiteProfile, load_acmite_profile
from bias_lab.course.profiles.audit import AUDIT_PROFILES, AuditProfile, load_audit_profile
from bias_lab.course.profiles.base import BaseProfile, SingleModelProfile
from bias_lab.course.profiles.bct import BCT_PROFILES, BctProfile, load_bct_profile
from bias_lab.course.profiles.bscore import BSCORE_PROFILES, BScoreProfile, load_bscore_profile
from bias_lab.course.profiles.selection import PROFILES, Profile, load_profile, select_runs
from bias_lab.course.profiles.social import SOCIAL_PROFILES, SocialProfile, load_social_profile

# The registry of the lessons with one run per profile. `bias-lab download` fetches the models named in it.
_SINGLE_RUN_PROFILES = (BSCORE_PROFILES, BCT_PROFILES, SOCIAL_PROFILES, ACMITE_PROFILES, AUDIT_PROFILES)

__all__ = [
    "PROFILES",
    "AcmiteProfile",
    "AuditProfile",
    "BScoreProfile",
    "BaseProfile",
    "BctProfile",
    "Profile",
    "SingleModelProfile",
    "SocialProfile",
    "list_all_runs",
    "load_acmite_profile",
    "load_audit_profile",
    "load_bct_profile",
    "load_bscore_profile",
    "load_profile",
    "load_social_profile",
    "select_runs",
]


def list_all_runs(name: str) -> list[BaseProfile]:
    """List the settings of every lesson under one profile.

    Args:
        name: "starter", "benchmark" or "paper".

    Returns:
        The settings of each run, without the overrides from environment variables.
    """
    return [*PROFILES[name], *(profiles[name] for profiles in _SINGLE_RUN_PROFILES)]
