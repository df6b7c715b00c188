"""Finds the model that a request names."""

from fastdeploy_dp.config.launch_spec import ApiSettings
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.ipc.control import Membership, ServedModel

MAX_SUGGESTED = 8


class ModelNames:
    def __init__(self) -> None:
        self._ours: dict[
            str, ServedModel
        ] = {}  # the models' names, and those of adapters that we have loaded
        self._announced: dict[str, ServedModel] = {}  # those that engines list
        self._models: list[ServedModel] = []
        self._has_fastdeploy = False  # kept while no rank is ready
        self._is_named = False

    def follow(self, settings: ApiSettings, membership: Membership) -> None:
        by_key = {model.key: model for model in membership.served if not model.is_leaving}
        self._models = list(by_key.values())
        self._ours = {name: model for model in self._models for name in model.names}
        for model in self._models:  # a name that one model had earlier may since have been given to another
            self._ours |= {name: model for name in settings.models[model.key].names if name in model.names}
        calls = membership.adapters.calls.items()
        self._ours |= {name: by_key[call.model] for name, call in calls if call.model in by_key}
        ranks = [
            (m.announcement, by_key[m.model])
            for m in membership.members
            if m.announcement and m.model in by_key
        ]
        self._announced = {name: model for announced, model in ranks for name in announced.models if name}
        self._has_fastdeploy |= any(announced.takes_any_name for announced, _ in ranks)
        self._is_named = any(cfg.served_model_name or cfg.attach for cfg in settings.models.values())

    @property
    def listed(self) -> list[str]:
        return list(self._ours | self._announced)

    def resolve(self, name: str) -> tuple[ServedModel, str | None]:
        """The model, and the name again if only some of its ranks may serve that. Raises ApiError."""
        if model := self._ours.get(name):
            return model, None
        # FastDeploy answers for "default", and for any name unless it was given one. So do we, for it.
        if self._has_fastdeploy and len(self._models) == 1 and (name == "default" or not self._is_named):
            return self._models[0], None
        if model := self._announced.get(name):  # as with an adapter that an engine loaded at its start
            return model, name
        choices = " or ".join(repr(model.names[0]) for model in self._models[:MAX_SUGGESTED])
        raise ApiError(
            404, f"model: {name!r:.200} is not served here; use {choices}", "model", "model_not_found"
        )
