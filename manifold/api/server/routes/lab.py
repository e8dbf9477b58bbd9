"""What the lab has kept: experiments, studies, maps and adapters."""

from fastapi import APIRouter, Response

import manifold
from manifold.api.middleware.responses import json_response
from manifold.api.server import inert
from manifold.api.server.routes.queues import one_at_a_time
from manifold.lab.adapters.records import AdapterList
from manifold.lab.experiments.records import ExperimentList, ExperimentReport
from manifold.lab.geometry.records import Study, StudyList
from manifold.lab.maps.records import MapList
from manifold.store import Store


def router(store: Store) -> APIRouter:
    routes = APIRouter(tags=["lab"])
    slow = [one_at_a_time()]

    @routes.get("/experiments", response_model=ExperimentList)
    def list_experiments() -> Response:
        """Finished or not, oldest first."""
        return json_response(ExperimentList(experiments=manifold.experiments.ls(store)))

    @routes.get("/experiments/{ref:path}/page", dependencies=slow, **inert.documented(inert.HTML))
    def experiment_page(ref: str) -> Response:
        """The report as a page. It needs the `plot` extra."""
        report = manifold.experiments.report(store, ref)
        return inert.reply(manifold.experiments.html(report), inert.HTML)

    @routes.get("/experiments/{ref:path}", dependencies=slow, response_model=ExperimentReport)
    def experiment_report(ref: str) -> Response:
        """`ref` is a title, or the start of a hash."""
        return json_response(manifold.experiments.report(store, ref))

    @routes.get("/studies", response_model=StudyList)
    def list_studies() -> Response:
        """Oldest first."""
        return json_response(StudyList(studies=manifold.geometry.ls(store)))

    @routes.get("/studies/{ref}/page", dependencies=slow, **inert.documented(inert.HTML))
    def study_page(ref: str) -> Response:
        """The study as a page. It needs the `plot` extra."""
        return inert.reply(manifold.geometry.html(manifold.geometry.get(store, ref)), inert.HTML)

    @routes.get("/studies/{ref}", response_model=Study)
    def get_study(ref: str) -> Response:
        """`ref` is a name, or the start of an id."""
        return json_response(manifold.geometry.get(store, ref))

    @routes.get("/maps", response_model=MapList)
    def list_maps() -> Response:
        """Accepted or not, oldest first."""
        return json_response(MapList(maps=manifold.maps.ls(store)))

    @routes.get("/adapters", response_model=AdapterList)
    def list_adapters() -> Response:
        """Oldest first."""
        return json_response(AdapterList(adapters=manifold.adapters.ls(store)))

    return routes
