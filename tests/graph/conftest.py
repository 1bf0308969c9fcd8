from engine.rig import async_rig, rig

__all__ = ["async_rig", "rig"]
