"""trialyard"""
