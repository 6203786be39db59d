"""What `--engine auto` takes on Gaudi, and the mode that the bridge finds when torch is imported."""

from warmbatch_worker.architectures import model_types


def test_the_table_lists_the_types_for_which_optimum_habana_has_static_shapes():
    from optimum.habana.transformers.generation import MODELS_OPTIMIZED_WITH_STATIC_SHAPES

    assert model_types(lambda each: each.gaudi.static_shapes) == sorted(MODELS_OPTIMIZED_WITH_STATIC_SHAPES)
