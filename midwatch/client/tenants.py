"""Tenants and keys."""

import builtins
from typing import cast

from midwatch.client.connection import Namespace, segment
from midwatch.model.access import Role
from midwatch.model.tenants import KeyInfo, NewKey, TenantInfo, TierInfo


class Tenants(Namespace):
    """For operators."""

    def create(self, name: str, tier: str, billing_id: str | None = None) -> TenantInfo:
        body = {"name": name, "tier": tier, "billing_id": billing_id}
        return cast(TenantInfo, self._connection.call("POST", "/v1/tenants", json=body))

    def list(self) -> builtins.list[TenantInfo]:
        return [*self._connection.pages("/v1/tenants")]

    def tiers(self) -> builtins.list[TierInfo]:
        return [*self._connection.pages("/v1/tiers")]

    def set_tier(self, name: str, tier: str) -> TenantInfo:
        return self._change("PUT", name, "/tier", {"tier": tier})

    def set_billing_id(self, name: str, billing_id: str | None) -> TenantInfo:
        return self._change("PUT", name, "/billing-id", {"billing_id": billing_id})

    def suspend(self, name: str) -> TenantInfo:
        """Cancel its runs, and refuse new ones until it is resumed."""
        return self._change("POST", name, "/suspend")

    def resume(self, name: str) -> TenantInfo:
        return self._change("POST", name, "/resume")

    def remove(self, name: str) -> TenantInfo:
        """Cancel its runs, then permanently erase everything but its usage."""
        return self._change("DELETE", name, "")

    def _change(self, method: str, name: str, rest: str, body: object = None) -> TenantInfo:
        path = f"/v1/tenants/{segment(name)}{rest}"
        return cast(TenantInfo, self._connection.call(method, path, json=body))


class Keys(Namespace):
    def create(self, role: str, label: str | None = None) -> NewKey:
        """An owner's or developer's key is for this client's tenant; the others span all."""
        spans = any(known == role and known.spans_tenants for known in Role)
        body = {"role": role, "label": label}
        return cast(NewKey, self._connection.call("POST", self._path(spans), json=body))

    def list(self, *, spanning: bool = False) -> builtins.list[KeyInfo]:
        """The tenant's keys, or with `spanning` the operator and billing keys."""
        return [*self._connection.pages(self._path(spanning))]

    def revoke(self, key_id: str) -> KeyInfo:
        return cast(KeyInfo, self._connection.call("DELETE", f"/v1/keys/{segment(key_id)}"))

    def _path(self, spanning: bool) -> str:
        return "/v1/keys" if spanning else self._connection.path("keys")
