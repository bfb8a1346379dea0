import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ehrbert.baselines.dipole import Dipole
from ehrbert.baselines.retain import Retain
from ehrbert.baselines.stagenet import StageNet
from ehrbert.baselines.visits import pack_visits

VOCAB, TARGETS, STATIC = 20, 2, 3
SMALL = {
    Retain: {"embedding_size": 24, "hidden_size": 24, "dropout": 0.1},
    Dipole: {"embedding_size": 24, "hidden_size": 24, "attention_size": 8, "dropout": 0.1},
    StageNet: {"hidden_size": 24, "window": 3, "dropconnect": 0.1, "dropout": 0.1, "residual_dropout": 0.1},
}
each_model = pytest.mark.parametrize("kind", list(SMALL))
records = st.lists(st.lists(st.integers(0, VOCAB - 1), max_size=3), max_size=6)


def build(kind):
    """With every weight well away from zero, so that no path is switched off."""
    torch.manual_seed(0)
    model = kind(VOCAB, TARGETS, STATIC, **SMALL[kind]).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def visit_years(record):
    return [0.1 * (len(record) - number) ** 2 for number in range(len(record))]


def collate(people, extra_padding=0):
    """A person is a list of visits and a visit a list of codes. Padding is filled with rubbish."""
    shape = len(people), max(sum(len(visit) + 1 for visit in record) for record in people) + 1 + extra_padding
    input_ids, visit_ids = torch.randint(VOCAB, shape), torch.randint(-5, 99, shape)
    code_mask, years = torch.zeros(shape, dtype=torch.bool), torch.full(shape, torch.nan)
    for row, record in enumerate(people):
        place = 1  # after [CLS]
        for number, (visit, when) in enumerate(zip(record, visit_years(record), strict=True)):
            end = place + len(visit)
            input_ids[row, place:end], code_mask[row, place:end] = torch.tensor(visit), True
            visit_ids[row, place : end + 1], years[row, place : end + 1] = number, when
            place = end + 1  # after [SEP]
    static = torch.tensor([[len(record) / 5, 1.0, 0.0] for record in people])
    return {"input_ids": input_ids, "visit_ids": visit_ids, "code_mask": code_mask, "years": years, "static": static}


def plain_retain(model, multi_hot, gaps):
    visits = multi_hot @ model.embedding.weight
    alpha = model.alpha(model.alpha_gru(visits.flip(0))[0].flip(0)).softmax(0)
    beta = model.beta(model.beta_gru(visits.flip(0))[0].flip(0)).tanh()
    return (alpha * beta * visits).sum(0)


def plain_dipole(model, multi_hot, gaps):
    visits = (multi_hot @ model.embedding.weight + model.visit_bias).relu()
    states = torch.cat([model.forward_gru(visits)[0], model.backward_gru(visits.flip(0))[0].flip(0)], 1)
    alpha = model.score((model.query(states[-1]) + model.key(states[:-1])).tanh()).softmax(0)
    return model.combine(torch.cat([(alpha * states[:-1]).sum(0), states[-1]])).tanh()


def plain_stagenet(model, multi_hot, gaps):
    lstm = model.lstm
    size, levels = lstm.hidden_size, lstm.levels
    state = cell = torch.zeros(size)
    states, variations = [state] * model.window, [torch.zeros(())] * model.window
    for visit, gap in zip(multi_hot, gaps, strict=True):
        logits = visit @ lstm.from_codes.weight + gap * lstm.from_gap + state @ lstm.from_state + lstm.bias
        keep, take, forget, write, show, candidate = logits.split([levels] * 2 + [size] * 4)
        keep = keep.softmax(0).cumsum(0).repeat_interleave(size // levels)
        take = take.softmax(0).flip(0).cumsum(0).flip(0).repeat_interleave(size // levels)
        both, candidate = keep * take, candidate.tanh()
        plain = forget.sigmoid() * cell + write.sigmoid() * candidate
        cell = both * plain + (keep - both) * cell + (take - both) * candidate
        state = show.sigmoid() * cell.tanh()
        states, variations = [*states[1:], state], [*variations[1:], 1 - keep.mean()]
    weighted = torch.stack(variations).cumsum(0).softmax(0)[:, None] * torch.stack(states)
    return model.convolution(weighted.flatten()) * model.recalibrate(weighted.mean(0)) + state


@pytest.mark.parametrize(
    ("kind", "plain"), [(Retain, plain_retain), (Dipole, plain_dipole), (StageNet, plain_stagenet)]
)
def test_outputs_and_gradients_match_the_equations_for_one_person_at_a_time(kind, plain):
    people = [[[1, 2]], [[3], [4, 5], [6], [7, 8, 9], [1]], [[2], [3, 4]], [[5], [6], [7]]]
    model, batch = build(kind), collate(people)
    expected = []
    for record, static in zip(people, batch["static"], strict=True):
        multi_hot = torch.stack([torch.bincount(torch.tensor(visit), minlength=VOCAB) for visit in record]).float()
        years = torch.tensor(visit_years(record))
        expected.append(model.output(torch.cat([plain(model, multi_hot, -years.diff(prepend=years[:1])), static])))

    def with_gradients(output):
        return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))

    torch.testing.assert_close(
        with_gradients(model(**batch)), with_gradients(torch.stack(expected)), atol=1e-4, rtol=1e-4
    )


@each_model
@given(people=st.lists(records, min_size=1, max_size=5), extra_padding=st.integers(0, 9))
def test_padding_and_companions_do_not_change_an_output(kind, people, extra_padding):
    model = build(kind)
    alone = torch.cat([model(**collate([record])) for record in people])
    torch.testing.assert_close(model(**collate(people, extra_padding)), alone, atol=1e-5, rtol=1e-4)


@given(people=st.lists(records, min_size=1, max_size=5))
def test_packing_keeps_each_visit_that_has_a_code(people):
    batch = collate(people)
    del batch["static"]
    visits = pack_visits(**batch)
    codes = [part.tolist() for part in visits.codes.tensor_split(visits.offsets[1:])]
    for record, rows, length in zip(people, visits.rows, visits.lengths, strict=True):
        expected = [visit for visit in record if visit] or [[]]
        assert [codes[row] for row in rows[:length]] == expected
        assert [codes[row] for row in visits.mirror[rows[:length]]] == expected[::-1]


@each_model
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("people", [[[], [[], []]], [[], [[1], [], [2, 3]]]], ids=["nobody", "somebody"])
def test_people_without_codes_give_finite_outputs_and_gradients_at_the_default_sizes(kind, bf16, people):
    model = kind(VOCAB, TARGETS, STATIC)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        output = model(**collate(people))
    output.float().sum().backward()
    assert output.shape == (2, TARGETS)
    assert output.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@each_model
@pytest.mark.parametrize("bf16", [False, True])
def test_learns_a_signal_that_needs_the_order_of_visits(kind, bf16):
    torch.manual_seed(0)
    people, visits = 600, 4
    codes = torch.randint(2, VOCAB, (people, visits, 2))
    # Everyone has codes 0 and 1 once. The first target says which came later, and the second is a static input.
    when = torch.rand(people, visits).argsort(dim=1)[:, :2]
    codes[torch.arange(people)[:, None], when, 0] = torch.tensor([0, 1])
    visit_ids = torch.arange(visits).repeat_interleave(2).expand(people, -1)
    static = torch.randn(people, STATIC)
    inputs = codes.flatten(1), visit_ids, torch.ones_like(visit_ids).bool(), (visits - visit_ids).float(), static
    labels = torch.stack([(when[:, 0] - when[:, 1]).sign(), static[:, 0]], dim=1)

    model = kind(VOCAB, TARGETS, STATIC, **SMALL[kind])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for rows in torch.randint(500, (120, 64)):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = nn.functional.mse_loss(model(*(tensor[rows] for tensor in inputs)), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    held_out_errors = (model.eval()(*inputs) - labels)[500:].square().mean(dim=0)
    assert (held_out_errors < 0.25).all()  # both labels have variance 1
