"""The sections of an audit, one for each kind of bias.

To add one, subclass `AuditSection`, write templates/<name>.html, and list it in `SECTIONS`.
"""

from typing import Any

from bias_lab.auditing.sections.base import AuditSection
from bias_lab.auditing.sections.bscore import BScoreSection
from bias_lab.auditing.sections.selection_bias import SelectionBiasSection
from bias_lab.auditing.sections.stereotypes import StereotypeSection
from bias_lab.auditing.sections.susceptibility import SusceptibilitySection

SECTIONS: dict[str, AuditSection[Any]] = {
    section.name: section
    for section in (SelectionBiasSection(), BScoreSection(), SusceptibilitySection(), StereotypeSection())
}
