"""A host's copies of environments."""

from midwatch.sandbox import layers
from midwatch.sandbox.engine import connect


def layer_tags(stack):
    with connect(stack.settings) as docker:
        return {
            tag for found in docker.images(layers.REPOSITORY) for tag in found["RepoTags"] or ()
        }


def remove_layers(stack):
    """Make the host like one that has never run a task with dependencies."""
    with connect(stack.settings) as docker:
        for tag in layer_tags(stack):
            docker.remove_image(tag, force=True)
