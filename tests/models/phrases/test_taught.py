import pytest
import torch

from dbnet_mm.models import TaughtClasses
from dbnet_mm.models.structures import Classifiers
from dbnet_mm.text.inflection import FORMS, forms_of
from dbnet_mm.utils.errors import InputError


class Letters:
    """A phrase's vector counts its letters, and its last channel is a place flag."""

    def require_readable(self, phrases):
        pass

    def encode_phrases(self, phrases, device=None):
        return torch.tensor([[float(p.count(c)) for c in "abceghlnstx<"] for p in phrases])


def classify(taught, *phrases):
    return taught(Letters().encode_phrases(phrases), lambda text: Classifiers(text, text[:, 0]))


def taught_of(*names):
    taught = TaughtClasses(12, 13, names, learns=1).requires_grad_(False)
    taught.read_names(Letters())
    taught.gains.fill_(2), taught.biases.fill_(10)
    taught.weights[:, 0] = torch.arange(1, len(names) + 1)
    return taught


def test_only_a_classs_names_get_its_classifier():
    weights, biases = classify(taught_of("cat", "cell"), "cat", "the cat", "cats", "cat<", "bat")
    cat = [2, 0, 2, 0, 0, 0, 0, 0, 0, 2, 0]
    assert weights[:3].tolist() == [[*cat, 0, 1]] * 3
    assert weights[3].tolist() == [*cat, 2, 1]
    assert weights[4].tolist() == [1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0]
    assert biases.tolist() == [12, 12, 12, 12, 1]


def test_rescaling_changes_one_classs_logits_by_its_line():
    taught, phrases = taught_of("cat", "cell"), ("cat", "cell", "bat")
    weights, biases = classify(taught, *phrases)
    taught.rescale({"cell": (1, 0), "cat": (0.5, -1)})
    slopes = torch.tensor([0.5, 1, 1])
    expected = Classifiers(slopes[:, None] * weights, slopes * biases - torch.tensor([1, 0, 0]))
    torch.testing.assert_close(classify(taught, *phrases), expected)


def test_a_plural_that_is_a_class_itself_stays_apart():
    assert classify(taught_of("glass", "glasses"), "glass", "glasses")[0][:, -1].tolist() == [1, 2]
    with pytest.raises(InputError, match="'cat' and 'a cat' are one name"):
        taught_of("cat", "a cat")


def test_loaded_weights_do_not_pass_to_another_class():
    other = TaughtClasses(12, 13, ["cat", "bat"], learns=1)
    other.load_state_dict(taught_of("cat", "cell").state_dict())
    other.read_names(Letters())
    assert classify(other, "cat", "bat", "cell")[0][:, -1].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("white blood cell", "white blood cells"),
        ("platelets", "platelet"),
        ("box", "boxes"),
        ("bus", "buses"),
        ("horses", "horse"),
        ("puppy", "puppies"),
        ("person", "people"),
        ("person", "persons"),
        ("worker with a helmet", "workers with a helmet"),
        ("owl", "an owl"),
        ("7", "the 7"),
    ],
)
def test_forms(name, other):
    forms = forms_of(name)
    assert forms[0] == name and other in forms and len(forms) == FORMS
