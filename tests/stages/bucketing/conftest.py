import pytest

import pipeline as wp
from pipeline.stages.bucketing.survey.surveying import survey_chain
from tests.support.breadth import LONG


@pytest.fixture
def full_surveys():
    """For a test that depends on the precision of a survey of the default size."""


@pytest.fixture(autouse=True)
def shorter_surveys(request, monkeypatch):
    """A survey takes 4,096 samples by default, which is most of this data many times over."""
    if not LONG and "full_surveys" not in request.fixturenames:
        monkeypatch.setattr(survey_chain, "__defaults__", (320,))
        monkeypatch.setattr(wp.survey, "__defaults__", (320,))
