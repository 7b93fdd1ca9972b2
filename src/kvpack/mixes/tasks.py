from kvpack.measuring.tasks import TASKS, joint_trial

__all__ = ["TASKS", "joint_trial"]
