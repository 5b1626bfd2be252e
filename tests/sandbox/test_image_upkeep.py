"""Upgrades, first builds and clean-up of images, each on an empty dockerd of its own."""

import io
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from midwatch.model.errors import Invalid
from midwatch.sandbox import builder, built_in_images, engine, image
from midwatch.sandbox.image_cleanup import remove_unused
from midwatch.settings import Settings
from midwatch.stack import system
from midwatch.stack.dockerd import Dockerd
from tests.support import services


@pytest.fixture
def settings(tmp_path):
    system.ensure_packages()
    daemon = Dockerd(tmp_path, Settings.model_fields["runtime"].default)
    with services.running(daemon):
        yield Settings(home=tmp_path, docker_host=daemon.host, base_image="mmdebstrap")


@pytest.fixture
def docker(settings):
    with closing(engine.connect(settings)) as api:
        yield api


def add(docker, tag):
    """An image of one empty file. Returns its id."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo(tag))
    repository, name = tag.split(":")
    docker.import_image_from_data(packed.getvalue(), repository=repository, tag=name)
    return builder.id_of(docker, tag)


def add_with_agent(docker, tag):
    return add(docker, image.agent_tag(add(docker, tag)))


def test_an_installation_keeps_its_image_until_the_operator_updates_it(settings, docker):
    released = add_with_agent(docker, "midwatch-base:0123456789abcdef")
    assert image.resolve(docker, settings, "default") == released
    current = add_with_agent(docker, built_in_images.recipe_tag(settings, "default"))
    assert image.resolve(docker, settings, "default") == released
    assert "`midwatch image update default`" in image.update_advice(settings)

    assert image.update(settings, "default")["id"] == current
    assert image.resolve(docker, settings, "default") == current
    assert image.update_advice(settings) == ""
    with pytest.raises(Invalid, match="midwatch image build reports DIR"):
        image.update(settings, "reports")


def test_runs_share_one_build_of_the_browser_and_an_operators_own_needs_none(settings, docker):
    add_with_agent(docker, built_in_images.recipe_tag(settings, "default"))  # It has no shell.
    assert image.names(docker) == ["default", "browser"]
    assert [found["name"] for found in image.described(settings)] == ["default"]

    def reason(_):
        with pytest.raises(Invalid, match=r"The browser image did not build .*/bin/sh") as raised:
            image.resolve(docker, settings, "browser")
        return str(raised.value)

    with ThreadPoolExecutor() as runs:
        assert len(set(runs.map(reason, range(4)))) == 1
    builds = docker.events(
        since=1,
        until=f"{datetime.now(UTC).timestamp():f}",
        filters={"event": "create"},
        decode=True,
    )
    assert len(list(builds)) == 1  # The container of the step that failed.

    own = add_with_agent(docker, "midwatch-own:browser")
    assert image.resolve(docker, settings, "browser") == own
    assert image.names(docker) == ["default", "browser"]


def test_only_images_that_nothing_has_used_lately_are_removed(settings, docker):
    unused = ["midwatch-base:old", "midwatch-bootstrap:latest", "midwatch-sandbox:old"]
    for tag in (*unused, "midwatch-sandbox:running", "midwatch-sandbox:neighbour", "other:image"):
        add(docker, tag)
    docker.create_container("midwatch-sandbox:running", "none", network_disabled=True)
    add_with_agent(docker, "midwatch-own:reports")
    add_with_agent(docker, built_in_images.recipe_tag(settings, "default"))
    image.update(settings, "default")
    assert remove_unused(settings) == []

    def tags():
        return {tag for found in docker.images() for tag in found["RepoTags"]}

    def tagged_at(tag):
        return datetime.fromisoformat(docker.inspect_image(tag)["Metadata"]["LastTagTime"])

    # A worker of another version marks its layer, as this one's marks its own.
    before, ours = tags(), image.ensure(settings)
    docker.tag("midwatch-sandbox:neighbour", "midwatch-sandbox", "neighbour")
    marked = tagged_at("midwatch-sandbox:neighbour")
    assert sorted(remove_unused(settings, marked - timedelta(microseconds=1))) == unused
    assert tags() == before - set(unused)
    assert tagged_at(ours) > marked
